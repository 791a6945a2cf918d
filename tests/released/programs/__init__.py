"""Programs written against commit 8925844. They stand for users' code, so they must run without being edited."""
