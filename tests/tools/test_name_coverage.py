from tools import name_coverage


def test_stand_ins_and_absent_modules_count_as_missing():
    page = name_coverage.page("2", {"cuda": ["Stream", "is_available", "absent"], "absent": ["a"]})
    assert "1 of the 4 public names" in page
    assert "**Missing:** `Stream absent`" in page
    assert "**Supported:** `is_available`" in page
