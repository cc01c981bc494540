import threading

import pytest

from opweave.futures import Future, collect_all, wait_all


def test_values_and_errors_pass_along_a_chain():
    first, second = Future(), Future()
    inverses = [each.then(lambda done: 1 / done.value()) for each in (first, second)]
    both = collect_all(inverses)
    second.set_result(0)
    assert not both.done()
    threading.Thread(target=first.set_result, args=(4,)).start()
    assert both.wait()[0].value() == 0.25
    with pytest.raises(ZeroDivisionError):
        wait_all(inverses)
