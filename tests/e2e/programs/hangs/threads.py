"""Waits in two threads, in ways that each version of Python has. A comment that starts with @ names its line."""

import threading
import time


def 海() -> None:
    for _ in range(2):
        time.sleep(600)  # @thread


class Model:
    def __init__(self) -> None:
        threading.Thread(target=海, daemon=True).start()
        wärten()  # @init


def wärten() -> None:
    while True:
        time.sleep(600)  # @main


Model()  # @module
