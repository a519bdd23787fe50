"""The program: command line, configuration, HTTP front, relay, admin API and dashboard."""
