from tests.properties.tally import checked


def pytest_terminal_summary(terminalreporter):
    if checked:
        terminalreporter.write_line(f"check_batch passed {checked['batches']:,} batches")
