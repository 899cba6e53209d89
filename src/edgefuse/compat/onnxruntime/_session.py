"""`InferenceSession`."""

from __future__ import annotations

import os
import time
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import edgefuse as ef
from edgefuse.api.inspection import devices_of, foreseen_shapes, profiled_run
from edgefuse.api.loading import Recipe
from edgefuse.compat._errors import ArgumentError
from edgefuse.compat._takeover import announce, overridden, overrides
from edgefuse.compat.onnxruntime._binding import IOBinding
from edgefuse.compat.onnxruntime._caches import Caches, Forms
from edgefuse.compat.onnxruntime._devices import OrtMemoryInfo
from edgefuse.compat.onnxruntime._exceptions import (
    Fail,
    InvalidArgument,
    ModelLoadCanceled,
    translated,
)
from edgefuse.compat.onnxruntime._file import File, ModelMetadata, NodeArg, node_arg
from edgefuse.compat.onnxruntime._options import (
    Additions,
    OrtExecutionProviderDevicePolicy,
    RunOptions,
    SessionOptions,
)
from edgefuse.compat.onnxruntime._profile import Profile
from edgefuse.compat.onnxruntime._providers import (
    BACKENDS,
    CPU,
    ProviderOptions,
    Providers,
    backends_for,
    get_available_providers,
    usable,
)
from edgefuse.compat.onnxruntime._saving import save
from edgefuse.compat.onnxruntime._values import OrtValue

_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
_MODELS_KEPT = 16
"""For a file with sequences as inputs, whose every length is a model."""


class InferenceSession:
    """With no `providers`, edgefuse picks the fastest device. `model` is the `edgefuse.Model`.

    Applications read the real class's private attributes, so these have the same names.
    """

    model: ef.Model

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **keywords: Any,
    ) -> None:
        for name in keywords.keys() - _KEYWORDS:  # ONNX Runtime ignores them, so they are common.
            warnings.warn(f'InferenceSession ignores the argument "{name}"', stacklevel=2)
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None
        self._model_bytes = None if is_path else path_or_bytes
        self._sess_options = self._sess_options_initial = options = sess_options or SessionOptions()
        self._enable_fallback = bool(keywords.get("enable_fallback", True))
        self._added: Additions = getattr(options, "_added", Additions())
        if self._added.is_cancelled:
            raise ModelLoadCanceled("the load was refused, because its options say to cancel")
        self._profile = Profile(options.profile_file_prefix) if options.enable_profiling else None
        self._profiling_start_time_ns = self._profile.start if self._profile else 0
        self._workers = ThreadPoolExecutor(2, "edgefuse-run")
        entries = getattr(options, "_entries", {})
        self._file = File(path_or_bytes, self._added, entries.get(_FOLDER_ENTRY))
        self._model_meta = self._file.metadata
        self._containers = {
            name: x for name, x in self._file.inputs.items() if x and _is_container(x)
        }
        gives_sequences = any(x and "seq(" in x.type for x in self._file.outputs.values())
        self._has_containers = bool(self._containers) or gives_sequences
        self.set_providers(providers, provider_options)
        if options.optimized_model_filepath:
            save(self._file, Path(options.optimized_model_filepath), entries)
        if self._profile:
            self._profile.add("session_initialization", self._profile.start)
            self._write_profile = weakref.finalize(self, self._profile.write)

    def __getstate__(self) -> dict[str, Any]:
        is_whole = not (self._file.has_external_data and self._model_path)
        source = bytes(self._file.content.view()) if is_whole else self._model_path
        return {"_source": source, "_options": self._sess_options, "_providers": self._chosen}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        model = state.get("model")  # Release 0.1 kept the file's bytes there.
        source = model._session.loader.origin.portable() if model else state["_source"]
        InferenceSession.__init__(self, source, state["_options"], [*state["_providers"].items()])

    @property
    def _sess(self) -> InferenceSession:
        return self

    @property
    def session_options(self) -> SessionOptions:
        """Of `_sess`."""
        return self._sess_options

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        if not providers:
            providers, provider_options = self._added.providers or self._by_policy(), None
        self._chosen = chosen = usable(providers, provider_options) if providers else {}
        threads = max(self._sess_options.intra_op_num_threads, 0) or None
        backend, shapes = backends_for(chosen) or "auto", self._file.overridden_shapes()
        self._recipe = overridden(Recipe(self._file.content, backend, shapes, threads=threads))
        self._models: dict[tuple[Any, ...], ef.Model] = {}
        self._forms = Forms(self._recipe)
        loaded = None if self._containers else self._model_for({})
        if not chosen:
            # Under an override the application goes on as it would have: with arrays on the host.
            devices = devices_of(loaded) if loaded and "backend" not in overrides() else ()
            used = {"cpu", *(device.backend for device in devices)}
            chosen = {name: {} for name, backend in BACKENDS.items() if backend in used}
        self._providers, self._provider_options = list(chosen), chosen
        self._describe(loaded)

    def _by_policy(self) -> list[str]:
        policies = OrtExecutionProviderDevicePolicy
        if self._added.policy in (policies.DEFAULT, policies.PREFER_CPU):
            return [CPU]
        return get_available_providers() if self._added.policy == policies.PREFER_GPU else []

    def _describe(self, model: ef.Model | None) -> None:
        """The file's own words come first. The model knows the types that the file leaves out."""
        file, metas = self._file, []
        for declared, specs in (
            (file.inputs, model.inputs if model else ()),
            (file.outputs, model.outputs if model else ()),
        ):
            found = {spec.name: node_arg(spec) for spec in specs}
            names = declared or found
            metas.append([declared.get(n) or found.get(n) or NodeArg(n, "", []) for n in names])
        self._inputs_meta, self._outputs_meta = metas
        self._overridable_initializers = [x for x in file.overridable.values() if x]
        self._known_inputs = {*file.overridable, *(x.name for x in self._inputs_meta)}
        self._required = {x.name for x in self._inputs_meta if not x.type.startswith("optional")}
        self._output_names = dict.fromkeys(x.name for x in self._outputs_meta)

    def _model_for(self, lengths: Mapping[str, int | None]) -> ef.Model:
        key, recipe = tuple(lengths.items()), self._recipe
        if (model := self._models.get(key)) is None:
            if self._has_containers:
                from edgefuse.compat.onnxruntime._containers import flattened

                content = self._file.rewritten(flattened(self._file.whole(), lengths))
                shapes = {n: x for n, x in (recipe.shapes or {}).items() if n not in lengths}
                recipe = replace(recipe, source=content, shapes=shapes)
            try:
                model = recipe.load()
            except ef.Error as error:
                raise translated(error) from error
            if not self._models:
                announce(model)
            self._models = dict([*self._models.items(), (key, model)][-_MODELS_KEPT:])
        self.model = model
        return model

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> ProviderOptions:
        return dict(self._provider_options)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [self._memory_info()] * len(self._inputs_meta)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [self._memory_info()] * len(self._outputs_meta)

    def _memory_info(self) -> OrtMemoryInfo:
        provider, options = next(iter(self._provider_options.items()))
        number = 0 if provider == CPU else int(options.get("device_id", 0))
        return OrtMemoryInfo(BACKENDS[provider].title(), device_id=number)

    def disable_fallback(self) -> None:
        """A run that fails is never tried again on another provider, whatever this says."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """No backend has any."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """The launches that edgefuse records follow any change of binding."""

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    def end_profiling(self) -> str:
        """Writes the profile, and gives its path. That is empty if there is none."""
        profile, self._profile = self._profile, None
        return self._write_profile() or "" if profile else ""

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        model, feeds = self._prepare(output_names, input_feed, run_options)
        return self._execute(model, output_names or self._output_names, feeds, None)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """`callback` gets the outputs, `user_data`, and an error's text or an empty string."""

        def job(feeds: Mapping[str, Any]) -> None:
            try:
                results, problem = self.run(output_names, feeds, run_options), ""
            except Exception as error:
                results, problem = [], str(error) or repr(error)
            callback(results, user_data, problem)

        self._require_inputs(input_feed)
        # `result` raises what the callback raised, which the future then logs.
        self._workers.submit(job, dict(input_feed)).add_done_callback(Future.result)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if iobinding._session is not self:
            raise ArgumentError("the IOBinding belongs to another session")
        try:
            iobinding._run(run_options)
        except ef.Error as error:  # Here ONNX Runtime raises RuntimeError, whatever the cause.
            raise Fail(str(error)) from error

    create_ortvalue_from_shape_and_type = staticmethod(OrtValue.ortvalue_from_shape_and_type)

    def _require_inputs(self, given: Mapping[str, Any]) -> None:
        if not given.keys() >= self._required:
            missing = [x.name for x in self._inputs_meta if x.name in self._required - {*given}]
            raise ArgumentError(f"the inputs {missing} are missing; the feed has {list(given)}")

    def _prepare(
        self, names: Sequence[str] | None, given: Mapping[str, Any], options: RunOptions | None
    ) -> tuple[ef.Model, dict[str, Any]]:
        """The model that is to run, and its feeds."""
        if options is not None and options.terminate:
            raise Fail("the run was refused, because its options say to terminate")
        self._require_inputs(given)
        for name in names or ():
            if name not in self._output_names:
                known = list(self._output_names)
                raise InvalidArgument(f'the model has no output "{name}"; it has {known}')
        feeds = {name: x._held if type(x) is OrtValue else x for name, x in given.items()}
        if self._containers:
            from edgefuse.compat.onnxruntime._containers import spread

            lengths, feeds = spread(self._containers, feeds)
            model = self._model_for(lengths)
        else:
            model = self.model
        for spec in model.inputs:
            x = feeds.get(spec.name)
            if type(x) is list:
                x = feeds[spec.name] = _array(spec.name, x, spec.dtype)
            if spec.shape == () and isinstance(x, np.ndarray) and x.size == 1:
                feeds[spec.name] = x.reshape(())  # ONNX Runtime takes any shape for a scalar.
        return model, feeds

    def _foreseen(
        self, model: ef.Model, feeds: Mapping[str, Any], names: Collection[str]
    ) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
        """The shapes and types of those of these outputs whose shapes do not depend on data."""
        shapes = foreseen_shapes(model, feeds) if names else {}
        known = [spec for spec in model.outputs if spec.name in shapes and spec.name in names]
        return {spec.name: (shapes[spec.name], spec.dtype) for spec in known}

    def _execute(
        self,
        model: ef.Model,
        names: Collection[str],
        feeds: Mapping[str, Any],
        out: Mapping[str, Any] | None,
        caches: Caches | None = None,
    ) -> list[Any]:
        try:
            if profile := self._profile:
                start = time.time_ns()
                results, kernels = profiled_run(model, feeds, out)
                profile.add("model_run", start, kernels)
            else:
                done = None
                if caches and out and not self._has_containers:
                    done = caches.run(self._forms, model, feeds, out)
                results = done or model.run(feeds, out)
        except ef.Error as error:
            raise translated(error) from error
        return [results[name] if name in results else _sequence(results, name) for name in names]


def _is_container(argument: NodeArg) -> bool:
    return not argument.type.startswith("tensor")


def _sequence(results: Mapping[str, Any], name: str) -> list[Any]:
    from edgefuse.compat.onnxruntime._containers import gathered

    return gathered(results, name)


def _array(name: str, feed: list[Any], dtype: np.dtype[Any]) -> Any:
    """A list takes the input's type. Arrays are never cast."""
    try:
        return np.array(feed, dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidArgument(f'the list for input "{name}" is not a tensor: {error}') from error
