def pytest_ignore_collect(collection_path):
    """Looking for doctests in the checks would import OpInfo, which takes seconds."""
    is_tool = collection_path.suffix == ".py" and not collection_path.name.startswith("test_")
    return True if is_tool else None
