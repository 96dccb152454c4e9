"""Programs that run in a guest or among the mocks."""
