"""The admin port: metrics, the admin API and the dashboard, and the client that commands use."""
