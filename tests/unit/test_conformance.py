from docs import conformance


def test_the_conformance_statement_says_what_the_code_does():
    page = conformance.PAGE.read_text("utf-8")
    assert page == conformance.filled(page), "run: python -m docs.conformance"
