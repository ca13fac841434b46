def pytest_ignore_collect(collection_path):
    """The other files hold no doctests, and importing some is slow or sets XLA's flags."""
    is_tool = collection_path.suffix == ".py" and not collection_path.name.startswith("test_")
    return True if is_tool else None
