import pytest

pytest.register_assert_rewrite("api.replies")


@pytest.fixture(scope="package")
def shared(server):
    """One sandbox, in a project of its own, for the tests that leave it running."""
    api = server.new_project()
    yield api.create(name="shared")
    api.delete_everything()
