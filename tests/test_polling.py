import pytest

from tests.polling import eventually


def test_polling_stops_once_the_condition_holds():
    answers = [True, True, False, False]
    eventually(lambda: answers.pop())
    assert answers == [True]


def test_a_timeout_fails_the_test_and_quotes_the_condition():
    queue = []
    with pytest.raises(pytest.fail.Exception, match=r"(?s)after 0\.05 seconds.*len\(queue\) == 3"):
        eventually(lambda: len(queue) == 3, timeout=0.05)
