"""`weir tune`: the engine limits that give one replica its highest SLO capacity."""
