"""Which models are wanted: those in the folder or in a config, less those that a caller unloaded."""

from dataclasses import dataclass, field, replace

from deployments.contract.errors import LoadError, TagserveError, cause_of, listing
from deployments.contract.model_config import WARMUP_FILE, Change, ModelConfig, read_config_file
from deployments.contract.options import ServerOptions
from deployments.contract.source import Source, TagSources
from deployments.machine.store import is_bucket, is_within, open_store
from deployments.sources.scan import Scanner, broken

# Each listing of a bucket costs money.
_FOLDER_POLL_SECONDS, _BUCKET_POLL_SECONDS = 1.0, 30.0


@dataclass
class Control:
    """What the config file and callers have asked for. It outlasts a restart of the Supervisor."""

    from_file: tuple[ModelConfig, ...] | None = None
    reloaded: tuple[ModelConfig, ...] | None = None
    """The models of a caller's reload. They replace the folder or the file, until the file changes."""
    unloaded: set[str] = field(default_factory=set)


class Catalog:
    """Finds the models that are wanted. Its methods read files, and are for one thread at a time."""

    def __init__(self, options: ServerOptions, control: Control) -> None:
        self._options = options
        self._control = control
        self._scanners: dict[str, Scanner] = {}
        self._file_read_at: float | None = None
        self.problem: str | None = None
        """Why the config file's latest contents are not in force."""
        self.unread: dict[str, str] = {}
        """By path, why the last scan could not read it."""

    @property
    def poll_seconds(self) -> float:
        """The pause between scans; 0 for a single scan."""
        if self._options.poll_seconds is not None:
            return self._options.poll_seconds
        return _BUCKET_POLL_SECONDS if any(map(is_bucket, self._scanners)) else _FOLDER_POLL_SECONDS

    def scan(self) -> dict[str, TagSources]:
        """Returns the wanted models by tag. Raises when the models folder can't be read."""
        found = self._everything()
        return {tag: self._with_options(found[tag]) for tag in found if tag not in self._control.unloaded}

    def follow_config_file(self, now: float) -> set[str]:
        """Reads the config file when that is due, and returns the tags that it has changed."""
        options, control = self._options, self._control
        every = options.config_poll_seconds
        due = (
            self._file_read_at is None
            or control.from_file is None
            or (every and now - self._file_read_at >= every)
        )
        if not (options.model_config_file and due):
            return set()
        self._file_read_at = now
        try:
            configs, self.problem = configs_in_file(options), None
        except LoadError as error:
            self.problem = f"{error} The models stay as they were."
            return set()
        if configs == control.from_file:
            return set()
        before = self._configs() or ()
        control.from_file, control.reloaded = configs, None
        return {config.tag for config in set(before) ^ set(configs)}

    def apply(self, change: Change) -> set[str]:
        """Applies a load, unload or reload, and returns the tags concerned. A refusal changes nothing."""
        control = self._control
        try:
            known = self._everything()
        except Exception as error:
            raise TagserveError(
                "unavailable", f"The models folder can't be read: {cause_of(error)}."
            ) from None
        if change.configs is not None:
            for config in change.configs:
                self._check_may_load(config)
            control.reloaded, control.unloaded = change.configs, set()
            return {*known, *(config.tag for config in change.configs)}
        tag = change.load or change.unload or ""
        if tag not in known:
            raise TagserveError(
                "unknown_model", f"There is no model {tag[:200]!r}. The tags are: {listing(known)}."
            )
        control.unloaded = control.unloaded - {tag} if change.load else control.unloaded | {tag}
        return {tag}

    def _configs(self) -> tuple[ModelConfig, ...] | None:
        options, control = self._options, self._control
        if control.reloaded is not None:
            return control.reloaded
        if options.model_config_file:
            return control.from_file or ()
        return (
            (ModelConfig(options.model_name, options.models),)
            if options.model_name and options.models
            else None
        )

    def _everything(self) -> dict[str, TagSources]:
        configs = self._configs()
        self.unread = {}
        if configs is None:
            found = (scanner := self._scanner(self._options.models or "")).scan()
            self.unread |= scanner.unread
            return found
        paths = {config.base_path for config in configs}
        self._scanners = {path: scanner for path, scanner in self._scanners.items() if path in paths}
        return {config.tag: self._configured(config) for config in configs}

    def _scanner(self, location: str) -> Scanner:
        if location not in self._scanners:
            self._scanners[location] = Scanner(open_store(location))
        return self._scanners[location]

    def _configured(self, config: ModelConfig) -> TagSources:
        try:
            scanner = self._scanner(config.base_path)
        except LoadError as error:
            return broken(config.tag, error.message)
        try:
            found = scanner.scan_one(config.tag).get(config.tag)
            self.unread |= scanner.unread
            problem = "There is no model under its base path yet. Copy one in."
        except Exception as error:
            found, problem = None, f"Its base path can't be read: {cause_of(error)}."
        if found is None:  # a mount that has dropped out looks empty
            self.unread[scanner.root] = f"{config.tag}: {problem}"
            return broken(config.tag, problem)
        if found.policy is None:
            return found
        serve = list(config.serve) if isinstance(config.serve, tuple) else config.serve
        changes = {
            "serve": serve or found.policy.serve,
            "labels": found.policy.labels | dict(config.version_labels),
        }
        return replace(found, policy=found.policy.model_copy(update=changes))

    def _check_may_load(self, config: ModelConfig) -> None:
        models = self._options.models
        folders = [models] if models else [each.base_path for each in self._control.from_file or ()]
        if not any(is_within(config.base_path, folder) for folder in folders):
            raise _outside(config)
        found = self._configured(config)
        if found.policy is None:
            problem = next(iter(found.versions.values())).problem
            raise TagserveError("bad_request", f"The model {config.tag!r} can't be served. {problem}")

    def _with_options(self, found: TagSources) -> TagSources:
        options, found = self._options, found.with_scale(self._options.scale)
        batch = {"max_size": options.batch_max_size, "wait_ms": options.batch_wait_ms}
        defaults = {name: value for name, value in batch.items() if value is not None}
        if options.replay_warmup and not defaults:
            return found

        def changed(source: Source) -> Source:
            own = source.settings.batch
            merged = own.model_copy(update=defaults | own.model_dump(exclude_unset=True))
            skipped = None if options.replay_warmup else f"model/{WARMUP_FILE}"
            files = {name: file for name, file in source.files.items() if name != skipped}
            return replace(source, files=files, settings=source.settings.model_copy(update={"batch": merged}))

        return replace(found, versions={number: changed(each) for number, each in found.versions.items()})


def configs_in_file(options: ServerOptions) -> tuple[ModelConfig, ...]:
    """Reads the config file's models. If a models folder is named too, they must lie within it."""
    store = open_store(options.model_config_file or "")
    configs = read_config_file(store.root, store.read)
    for config in configs:
        if options.models and not is_within(config.base_path, options.models):
            raise LoadError(_outside(config).message)
    return configs


def _outside(config: ModelConfig) -> TagserveError:
    return TagserveError(
        "forbidden",
        f"The base_path of {config.tag!r} is outside the folders that the server was started with. "
        "Move the model there, or give `tagserve run` a models folder that holds it.",
    )
