"""A loaded model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from edgefuse.api.feeds import Signature
from edgefuse.dtypes import Array
from edgefuse.errors import Error, InputError
from edgefuse.locks import Lockable
from edgefuse.session.loaded import LoadedModule
from edgefuse.session.session import Session
from edgefuse.session.sizes import Sized
from edgefuse.session.state import State
from edgefuse.source.origin import Origin

if TYPE_CHECKING:
    from concurrent.futures import Future

    from edgefuse.compiler.plan import Plan
    from edgefuse.session.submissions import Submissions

Feeds = Mapping[str, Any] | Sequence[Any]
Reload = Callable[[Origin], Callable[[], "Model"]]
"""Gives a function that can be pickled, and that loads a model again."""
_first_submission = Lockable()


class Model:
    """What `ef.load` returns. Any number of threads may run it at once."""

    def __init__(self, session: Session, reload: Reload | None = None) -> None:
        self.inputs, self.outputs = session.interface.inputs, session.interface.outputs
        self._signature: Signature | None = Signature(session)
        self._state, self._reload = State(), reload
        self._latest: tuple[LoadedModule, Sized] | None = None
        self._first_plan: Plan | None = None
        self._submissions: Submissions | None = None

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._reload is None:
            raise InputError("only a model that came from ef.load can be pickled")
        self._settle()
        return _unpickle, (self._reload(self._session.loader.origin), self._state.arrays())

    def _open(self) -> Signature:
        if self._signature is None:
            raise InputError("the model is closed")
        return self._signature

    @property
    def _session(self) -> Session:
        return self._open().session

    def run(self, feeds: Feeds, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Every output, by name. Those that `out` names are written into the memory it gives."""
        signature = self._signature or self._open()
        if self._submissions is not None:
            self._submissions.settle()
        specs, data = signature.feeds(feeds)
        places = None if out is None else signature.places(signature.memories(out), data)
        results, loaded, sized = signature.session.run(specs, data, places, self._state)
        self._latest = loaded, sized
        if out is not None:
            results.update(out)
        return results

    def submit(self, feeds: Feeds, out: Mapping[str, Any] | None = None) -> Future[dict[str, Any]]:
        """Starts a run, and returns a future of what `run` would return or raise.

        Leave the memory of `feeds` and `out` alone until it is done. A model with variables does
        its runs in the order of their submission.
        """
        from concurrent.futures import Future

        from edgefuse.session.submissions import Submissions

        signature, state = self._open(), self._state
        session = signature.session
        try:  # Here, because a DLPack producer orders its work by the calling thread's stream.
            specs, data = signature.feeds(feeds)
            memories = None if out is None else signature.memories(out)
        except Error as error:
            failed = Future[dict[str, Any]]()
            failed.set_exception(error)
            return failed
        given = dict(out or {})

        def run() -> dict[str, Any]:
            places = None if memories is None else signature.places(memories, data)
            results, loaded, sized = session.run(specs, data, places, state)
            if self._signature is not None:
                self._latest = loaded, sized
            return {**results, **given}

        with _first_submission.lock:
            submissions = self._submissions or Submissions(len(session.pool.members))
            self._submissions = submissions
        return submissions.add(run, in_turn=session.may_have_variables)

    def _settle(self) -> None:
        if self._submissions is not None:
            self._submissions.settle()

    @property
    def plan(self) -> Plan:
        """For the latest run's shapes. Before a run, for those given to `load` or in the file."""
        from edgefuse.session.plans import plan_before_runs, plan_of_run

        session = self._session
        if self._latest is not None:
            return plan_of_run(session, *self._latest)
        if self._first_plan is None:
            self._first_plan = plan_before_runs(session)
        return self._first_plan

    def reset(self) -> None:
        """Gives every variable its first value again."""
        self._settle()
        self._state.replace({})

    def clone(self) -> Model:
        """A model with this one's code and weights, and with fresh state."""
        twin = Model(self._session, self._reload)
        twin._latest = self._latest
        return twin

    def close(self) -> None:
        """Frees what no clone uses, once the runs in progress or submitted have ended."""
        self._signature = self._latest = self._submissions = None
        self._state = State()


def _unpickle(load: Callable[[], Model], variables: Mapping[str, Array]) -> Model:
    """Pickles refer to it by this name."""
    model = load()
    model._state.replace(variables)
    return model
