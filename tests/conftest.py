def pytest_addoption(parser):
    parser.addoption("--real", action="store_true", help="run the checks on real wheels, and only those")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name.startswith("test_"):
        return (collection_path.parent.name == "real") != config.getoption("--real") or None
    return None
