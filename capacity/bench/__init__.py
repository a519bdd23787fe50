"""`weir bench`: open-loop load on a real server, and the rate that it sustains within targets."""
