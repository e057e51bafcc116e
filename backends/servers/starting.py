"""Starts a server, as a process or in a container, or says why it did not start."""

import os
import secrets
import socket
from collections.abc import Sequence
from pathlib import Path

from gatelab.backends.conversion.plan import Prepared
from gatelab.backends.machine.cards import own_cards
from gatelab.backends.machine.engines import find_engine
from gatelab.backends.machine.facts import Facts
from gatelab.backends.machine.launches import Launch, Offer
from gatelab.backends.machine.weights import files_of
from gatelab.backends.protocol import LOOPBACK
from gatelab.backends.servers.diagnosis import Diagnosed, failure
from gatelab.backends.servers.dialects import DIALECTS, Load
from gatelab.backends.servers.history import Start, remember_start, starts
from gatelab.backends.servers.readiness import await_readiness
from gatelab.backends.servers.runtimes import Runtime
from gatelab.store.errors import WorkError
from gatelab.store.lab.models import ServerModel, flag_names


def start_server(
    name: str, spec: ServerModel, prepared: Prepared, facts: Facts, runtime: Runtime, key: str, beside: Sequence[int]
) -> Launch:
    """Return a launch whose record holds its offer. Images are tried in turn, those that have worked here first."""
    adapter = prepared.adapter.fetch() if prepared.adapter else None
    (card, *more), alias = own_cards(spec.gpus), f"{name}-{secrets.token_hex(4)}"
    load = Load(spec, prepared.weights.fetch(), adapter, facts, card, alias, beside, more)
    case = {"card": load.card.name, "architecture": facts.architecture, "quantisation": facts.quantisation}
    tries = [Start(**case, backend=spec.backend, runtime=each) for each in spec.image or [runtime.program or ""]]
    worked = {start.case for start in starts() if not start.cause}
    failures: dict[str, Diagnosed] = {}
    for start in sorted(tries, key=lambda start: start.case not in worked):
        launch = Launch()
        try:
            start.version = _start(launch, load, runtime, start.runtime if spec.image else None, key)
            return launch
        except WorkError as error:
            launch.record.note(str(error))
            launch.close()
            where = f" in {start.runtime}" if spec.image else ""
            failures[start.runtime] = failed = failure(f"{name} did not start{where}", launch.record.output())
            start.cause = failed.summary
        except BaseException:
            launch.close()
            raise
        finally:
            if start.cause or launch.record.offer:
                remember_start(start.model_copy(update={"digest": launch.record.digest}))
    raise WorkError("\n".join(map(str, failures.values())))


def _start(launch: Launch, load: Load, runtime: Runtime, image: str | None, key: str) -> str:
    spec, dialect, port = load.spec, DIALECTS[load.spec.backend], free_port()
    flags = [*dialect.flags(load), *runtime.with_full_paths(spec.flags), "--port", str(port)]
    if image:
        _start_container(launch, load, runtime, image, flags, port)
    else:
        assert runtime.program
        env = dialect.env | dialect.local_env(load, runtime.program) | spec.env
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(dialect.ambient)}
        command = [runtime.program, *dialect.lead(load, [spec.backend]), *flags, "--host", LOOPBACK]
        launch.start_process(command, env, inherited)
    root = f"http://{LOOPBACK}:{port}"
    version, context, slots, constrains, opens_thought = await_readiness(launch, load, root)
    described = " ".join(filter(None, [spec.backend, version, image and f"in {image} ({launch.record.digest})"]))
    launch.record.offer = Offer(
        key=key,
        url=f"{root}/v1",
        alias=load.alias,
        runtime=described,
        constrains=constrains,
        opens_thought=opens_thought,
        context=context,
        slots=slots,
    )
    launch.record.save()
    launch.record.note(f"Ready: {described}, with {slots} requests at once and a context of {context}.")
    return version


def _start_container(launch: Launch, load: Load, runtime: Runtime, image: str, flags: Sequence[str], port: int) -> None:
    spec, dialect, engine = load.spec, DIALECTS[load.spec.backend], find_engine(load.spec.engine)
    entrypoint = engine.pulled(image, launch.record.log)["Config"].get("Entrypoint") or []
    command = [*dialect.lead(load, [spec.backend] if spec.program else entrypoint), *flags, "--host"]
    weights = [load.weights] if load.weights.is_dir() else files_of(load.weights)
    reads = [*weights, *filter(None, [load.adapter]), *map(Path, runtime.files.values())]
    given = flag_names(spec.container_flags)
    ours = [*engine.mount_flags(reads), *([f"--entrypoint={spec.program}"] if spec.program else [])]
    ours += [] if given & {"--gpus", "--device"} else engine.card_flags(*load.cards)
    ours += [] if given & {"--ipc", "--shm-size"} else dialect.container_flags()
    ours += spec.container_flags
    env = dialect.env | spec.env
    published = f"--publish={LOOPBACK}:{port}:{port}"
    created = launch.create_container(engine, image, [published, *ours], [*command, "0.0.0.0"], env)
    # On the host's own network, which a flag or the engine's settings may choose, that would be every interface.
    if created["HostConfig"]["NetworkMode"] == "host":
        launch.create_container(engine, image, ours, [*command, LOOPBACK], env)
    launch.start_container()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])
