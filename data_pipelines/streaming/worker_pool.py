"""Loader processes, each with a connection of its own, so that one that dies cannot block the others or their parent.

torch's DataLoader gives its workers one pipe. If a worker is killed while it writes there, the parent waits for the
rest of the message for ever. It also raises from a SIGCHLD handler, in the middle of whatever the parent is doing.
"""

import atexit
import os
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from threading import Event
from typing import Generic, Self, TypeVar

import torch
from torch import multiprocessing

from data_pipelines.errors import InputError, explained
from data_pipelines.storage.retry import give_up_soon

Result = TypeVar("Result")

ENDING_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
"""Beside SIGTERM and SIGINT: what a closed terminal or a scheduler sends, and what ends a process by default."""
_POLL_SECONDS = 0.2
_SECONDS_TO_END = 5.0
_ADVICE = {
    signal.SIGKILL: " If memory ran out, lower data.workers.",
    signal.SIGBUS: " /dev/shm may be full: enlarge it, or lower data.workers.",
}
_is_worker = False


class WorkerLost(InputError):
    """A loader process has died, or cannot be reached."""


def is_worker() -> bool:
    return _is_worker


class WorkerPool(Generic[Result]):
    """A pool of loader processes. Job n goes to worker n modulo their number; take results in that order."""

    def __init__(self, work: Callable[[int], Result], workers: int, niceness: int = 0) -> None:
        self._work = work
        self._workers = workers
        self._niceness = niceness
        self._connections: list[Connection] = []
        self._processes: list[BaseProcess] = []

    def __enter__(self) -> Self:
        atexit.register(self._stop)  # Before multiprocessing's own hook, which would wait for them.
        try:
            for _ in range(self._workers):
                ours, theirs = multiprocessing.Pipe()
                self._connections.append(ours)
                process = multiprocessing.Process(
                    target=_serve, args=(self._work, theirs, self._connections, self._niceness), daemon=True
                )
                with theirs:
                    process.start()
                self._processes.append(process)
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def submit(self, job: int) -> None:
        with suppress(OSError):  # `result` reports a dead worker.
            self._connections[job % self._workers].send(job)

    def result(self, job: int, cancelled: Event) -> Result | None:
        """None once `cancelled` is set. Raises what the work raised."""
        connection = self._connections[job % self._workers]
        while not cancelled.is_set():
            if connection.poll(_POLL_SECONDS):
                try:
                    result = connection.recv()
                except (EOFError, OSError) as error:
                    raise _lost(self._processes[job % self._workers], error) from error
                if isinstance(result, Exception):
                    raise result
                return result
        return None

    def _stop(self) -> None:
        if _is_worker:  # It has only inherited this pool.
            return
        atexit.unregister(self._stop)
        for connection in self._connections:
            connection.close()
        for process in self._processes:
            process.terminate()  # One that is waiting for a server gives up.
        deadline = time.monotonic() + _SECONDS_TO_END
        for process in self._processes:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join()


def _lost(process: BaseProcess, error: Exception) -> WorkerLost:
    process.join(1)
    if process.exitcode is None:
        return WorkerLost(f"A loader worker cannot be reached: {explained(error)}")
    if process.exitcode >= 0:
        return WorkerLost(f"A loader worker exited with status {process.exitcode}.")
    killer = signal.Signals(-process.exitcode)
    return WorkerLost(f"A loader worker was killed by {killer.name}.{_ADVICE.get(killer, '')}")


def _serve(
    work: Callable[[int], object], connection: Connection, inherited: Sequence[Connection], niceness: int
) -> None:
    """Until the parent closes its end, or dies."""
    global _is_worker
    _is_worker = True
    os.nice(niceness)
    for parents_end in inherited:
        parents_end.close()
    # Schedulers and terminals signal the whole job. Workers must last until their parent has saved.
    signal.signal(signal.SIGTERM, lambda *_: give_up_soon())
    for number in (signal.SIGINT, *ENDING_SIGNALS):
        signal.signal(number, signal.SIG_IGN)
    torch.set_num_threads(1)
    # A large reply fills the connection, and must not hold up the next job.
    with ThreadPoolExecutor(1) as sender, suppress(EOFError, OSError):
        while True:
            sender.submit(connection.send_bytes, _reply(work, connection.recv()))


def _reply(work: Callable[[int], object], job: int) -> memoryview:
    try:
        return ForkingPickler.dumps(work(job))
    except (InputError, OSError) as error:
        return ForkingPickler.dumps(error)
    except Exception as error:
        failure = RuntimeError(f"A loader worker raised {explained(error)}")
        failure.add_note(traceback.format_exc())
        return ForkingPickler.dumps(failure)
