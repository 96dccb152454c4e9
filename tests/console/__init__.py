"""The web console, in headless Chromium, against a real server and real VMs."""
