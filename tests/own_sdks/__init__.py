"""Warren's own SDKs. `sdks` has the tests of E2B's."""
