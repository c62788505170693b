import threading

from gpulock.base.background import Background
from tests.support.command import wait_until


def test_stopping_ends_the_idle_threads_and_waits_for_no_work():
    before, started, released = set(threading.enumerate()), [], threading.Event()
    background = Background(16)
    workers = set(threading.enumerate()) - before
    background.submit(lambda: (started.append(threading.current_thread()), released.wait(60)))
    wait_until(lambda: started)
    background.stop()
    alive = [each for each in workers if each.is_alive()]
    released.set()
    assert alive == started
