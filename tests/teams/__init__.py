"""Many teams on one installation: roles, events, webhooks, accounting and monitoring."""
