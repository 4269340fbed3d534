import pytest

from orchestrator.data.tables.readers import read_table


@pytest.fixture(scope="session")
def write_file(tmp_path_factory):
    """Return a function that writes text or bytes to a temporary file, and returns its path."""
    directory = tmp_path_factory.mktemp("tables")

    def write_content(content, name="table.csv"):
        path = directory / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


@pytest.fixture(scope="session")
def parse_table(write_file):
    """Return a function that reads text or bytes as a CSV file."""
    return lambda content, *expected_columns: read_table(write_file(content), expected_columns)
