"""What the gateway says about itself: logs, metrics, history, decisions and a diagnosis."""
