"""The test environments besides .venv. Run them with `make test-matrix`, `test-versions`, `test-install`.

Sessions share environments, which nox's own can't do, so this file builds them under .nox/.
Arguments after `--` go to pytest.
"""

import os
import platform
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"

ROOT = Path(__file__).resolve().parent
ENVIRONMENTS = ROOT / ".nox"

TORCH, OLDEST_TORCH = "2.13", "2.6"
MEGATRON, OLDEST_TRAINING = "0.21.0", "0.17.1"
MEGATRON_BETWEEN = ["0.18.2", "0.19.2", "0.20.1"]
NVRX = "0.7.1"
LIGHTNING = "2.6.6"
AZURITE = "3.37.0"
MEGATRON_WITH_VERLS_QUEUE = "0.16.1"

# Where releases differ most: timing, the async queue, the trackers and falling back.
MAIN_FLAG_TESTS = "(test_saving and not parallel) or test_async or test_commit or cost"
MAIN_FLAG_TESTS += " or two_ranks_a_node or rollback or unusual_one"
# The core environment runs the first two on another megatron-core. `make test-long` runs them all.
LONG_TESTS = [
    "tests/strategies/test_crash.py",
    "tests/strategies/test_interrupts.py",
    "tests/training/test_gpu_scenarios.py",
    "tests/training/test_preemption.py",
]
WITHOUT_LONG_TESTS = [f"--ignore={path}" for path in LONG_TESTS]
# `make test-long` runs the other sweeps of kills, and the second variant of each trainer on all its tests.
QUICK_TRAINER_TESTS = "not (test_file_trainers and (Lora or Zero3)) and (not any_file_operation"
QUICK_TRAINER_TESTS += " or (HuggingFace and async) or (Zero2 and not async))"
DOCTOR_ON_REAL_TRAINERS = "tests/cli/doctor/real_trainers.py"
LONG_CLIENT_TESTS = [f"tests/clients/test_{name}.py" for name in ("ray", "ray_train", "verl")]


@dataclass(frozen=True)
class Environment:
    session: nox.Session
    path: Path

    def run(self, program: str, *arguments: str | Path, silent: bool = False, **variables: str) -> str:
        variables["PATH"] = f"{self.path / 'bin'}{os.pathsep}{os.environ['PATH']}"
        return str(self.session.run(self.path / "bin" / program, *arguments, env=variables, silent=silent))

    def install(self, *arguments: str | Path) -> None:
        self.run("python", "-m", "pip", "install", "-q", "-c", ROOT / "constraints.txt", *arguments)

    def install_changing_nothing(self, *arguments: str | Path) -> None:
        """Fails if a package that is already there moves to another version."""
        before = self._packages()
        self.install(*arguments)
        if changed := before - self._packages():
            self.session.error(f"Installing the plugin replaced {sorted(changed)}")

    def test(self, *arguments: str, require: str = "", **variables: str) -> None:
        self.run("pytest", f"--require={require}", *arguments, *self.session.posargs, **variables)

    def _packages(self) -> set[str]:
        listing = self.run("python", "-m", "pip", "list", "--format=freeze", silent=True)
        return {line for line in listing.splitlines() if "==" in line and "fast-ckpt" not in line}


def virtual_environment(session: nox.Session, path: Path, python: str, torch: str = TORCH) -> Environment:
    environment = Environment(session, path)
    if not (path / "bin" / "python").exists():
        session.run(python, "-m", "venv", path)
        environment.install("--upgrade", "pip")
    # First, so that no framework pulls in another release.
    environment.install(f"torch=={torch}.0")
    return environment


def torch_on_python_312(session: nox.Session, path: Path, torch: str = TORCH) -> Environment:
    """conda-forge has a small CPU build of torch; PyPI's is several GB."""
    if not shutil.which("micromamba"):
        return virtual_environment(session, path, "python3.12", torch)
    if not (path / "bin" / "python").exists():
        packages = ["python=3.12", f"pytorch-cpu={torch}", "pip"]
        session.run("micromamba", "create", "-q", "-y", "-p", path, "-c", "conda-forge", *packages)
    return Environment(session, path)


def python_312(session: nox.Session, torch: str = TORCH) -> Environment:
    """Python 3.12 with the plugin."""
    environment = torch_on_python_312(session, ENVIRONMENTS / f"torch-{torch}", torch)
    environment.install("--editable", ".[dev,dashboard]")  # Selecting by marker imports every test module.
    return environment


def with_megatron(session: nox.Session, version: str) -> Environment:
    environment = python_312(session)
    environment.install("-r", "requirements/training.txt", f"megatron-core=={version}")
    return environment


def beside(environment: Environment, name: str, *arguments: str) -> str:
    """Installs packages, without their dependencies, into a directory that is on the path only on request."""
    target = ENVIRONMENTS / name
    shutil.rmtree(target, ignore_errors=True)
    environment.install("--no-deps", "--target", target, *arguments)
    return str(target)


def nvrx_beside(environment: Environment) -> str:
    # Its only wheel asks for a newer glibc than the parts that we use need.
    wheel = ["--only-binary=:all:", f"--platform=manylinux_2_39_{platform.machine()}"]
    return beside(environment, "nvrx", *wheel, f"nvidia-resiliency-ext=={NVRX}")


def clients_beside(environment: Environment) -> str:
    return beside(environment, "clients", "--no-compile", "-r", "requirements/clients.txt")


def bridge_beside(environment: Environment) -> str:
    return beside(environment, "bridge", "--no-compile", "-r", "requirements/bridge.txt")


def cloud_beside(environment: Environment) -> str:
    """The `cloud` extra and other clients, with their dependencies. Other sessions run without."""
    shutil.rmtree(target := ENVIRONMENTS / "cloud", ignore_errors=True)
    environment.install("--target", target, "-r", "requirements/cloud.txt")
    return str(target)


@nox.session(tags=["matrix"])
def training(session: nox.Session) -> None:
    """The flag and the strategies on the newest megatron-core, without NVRx and with it."""
    environment = with_megatron(session, MEGATRON)
    environment.test("tests/training", "tests/strategies", *WITHOUT_LONG_TESTS, require="training")
    environment.test("tests/released", "tests/adapters", "-m", "training", require="training")
    environment.test("-m", "nvrx", require="nvrx", PYTHONPATH=nvrx_beside(environment))


@nox.session(name="training-oldest", default=False)
def training_oldest(session: nox.Session) -> None:
    """A quick look at the flag on the first megatron-core whose wheel holds megatron.training."""
    with_megatron(session, OLDEST_TRAINING).test("tests/training", "-k", MAIN_FLAG_TESTS, require="training")


def with_nemo2(session: nox.Session) -> Environment:
    python = sys.executable if sys.version_info[:2] == (3, 11) else "python3.11"
    environment = virtual_environment(session, ENVIRONMENTS / "nemo2", python)
    environment.install("-r", "requirements/nemo2.txt")
    environment.install_changing_nothing("--editable", ".")
    environment.install("-r", "requirements/nemo2.txt", "--editable", ".[dev,dashboard]")
    return environment


@nox.session(tags=["matrix"])
def nemo2(session: nox.Session) -> None:
    """NeMo 2.7, and the strategies on the oldest megatron-core."""
    environment = with_nemo2(session)
    # The tests marked nvrx are for a newer NVRx than NeMo 2 brings.
    environment.test("tests/strategies", *WITHOUT_LONG_TESTS, "-m", "not nvrx")
    environment.test("-m", "nemo2", require="nemo2")
    session.notify("lightning")  # In CI, only this session's lane may use .venv.


@nox.session
def lightning(session: nox.Session) -> None:
    """The callback on a newer Lightning than NeMo allows, beside the core environment."""
    session.run("make", ".venv/.test")
    environment = Environment(session, ROOT / ".venv")
    path = beside(environment, "lightning", "--no-compile", f"lightning=={LIGHTNING}")
    environment.test("tests/nemo_plugin/test_lightning.py", require="lightning", PYTHONPATH=path)


@nox.session(tags=["matrix"])
def bridge(session: nox.Session) -> None:
    """Megatron Bridge, whose async save needs NVRx."""
    environment = with_megatron(session, MEGATRON)
    path = os.pathsep.join([bridge_beside(environment), nvrx_beside(environment), cloud_beside(environment)])
    tests = ["tests/nemo_plugin", "tests/adapters"]
    environment.test(*tests, "-m", "bridge", require="bridge,cloud", PYTHONPATH=path)


@nox.session(tags=["matrix"])
def clients(session: nox.Session) -> None:
    """The switch under torchtitan, verl and Accelerate."""
    environment = with_megatron(session, MEGATRON)
    path = os.pathsep.join([clients_beside(environment), nvrx_beside(environment)])
    tests = [
        "tests/clients",
        "tests/adapters",
        "tests/trainers",
        "-m",
        "clients",
        "-k",
        "not any_file_operation",
    ]
    ignored = [f"--ignore={path}" for path in LONG_CLIENT_TESTS]
    environment.test(*tests, *ignored, require="clients", PYTHONPATH=path)


def with_trainers(session: nox.Session) -> Environment:
    """It has no megatron-core, as most of these trainers' users don't."""
    environment = virtual_environment(session, ENVIRONMENTS / "trainers", sys.executable)
    environment.install("-r", "requirements/trainers.txt", "--editable", ".[dev,dashboard]")
    return environment


@nox.session(tags=["matrix"])
def trainers(session: nox.Session) -> None:
    """The switch under Hugging Face's Trainer, DeepSpeed and Lightning without NeMo."""
    tests = ["tests/trainers", "tests/adapters", "-m", "trainers", "-k", QUICK_TRAINER_TESTS]
    with_trainers(session).test(*tests, require="trainers")


@nox.session(tags=["matrix"])
def cloud(session: nox.Session) -> None:
    """Buckets under `pretrain()` and beside Multi-Storage Client, and the contract on Azure's emulator."""
    environment = with_megatron(session, MEGATRON)
    session.run("npm", "install", "--silent", "--prefix", ENVIRONMENTS / "servers", f"azurite@{AZURITE}")
    path = cloud_beside(environment)
    tests = [
        "tests/cloud/test_pretrain.py",
        "tests/cloud/test_msc.py",
        "tests/cloud/test_calls.py",
        "tests/stores/test_contract.py",
    ]
    environment.test(*tests, require="training,cloud,msc,azurite", PYTHONPATH=path)


@nox.session(tags=["versions"])
@nox.parametrize("version", [OLDEST_TRAINING, *MEGATRON_BETWEEN])
def megatron(session: nox.Session, version: str) -> None:
    """The flag and the strategies on each older megatron-core."""
    tests = ["tests/training", "tests/strategies", "tests/adapters"]
    with_megatron(session, version).test(*tests, require="training")


@nox.session(name="oldest-torch", tags=["versions"])
def oldest_torch(session: nox.Session) -> None:
    """The engine and the strategies on the oldest torch that pyproject.toml admits."""
    environment = python_312(session, OLDEST_TORCH)
    environment.install("-r", "requirements/megatron.txt")
    environment.test("tests/engine", "tests/strategies")


@nox.session
@nox.parametrize("source", ["wheel", "git", "editable"])
def install(session: nox.Session, source: str) -> None:
    """What a user does, outside the checkout, with a wheel, the last commit or an editable install."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        environment = torch_on_python_312(session, directory / "python-3.12")
        if source == "wheel":
            environment.run("pip", "wheel", "-q", "--no-deps", "--wheel-dir", directory, ROOT)
            plugin = [*directory.glob("*.whl")]
        else:
            plugin = [f"git+{ROOT.as_uri()}"] if source == "git" else ["--editable", ROOT]
        shutil.copytree(ROOT / "examples", directory / "examples")
        shutil.copytree(ROOT / "tests" / "install", directory / "checks")
        (directory / "bench").mkdir()
        with session.chdir(directory):
            environment.install_changing_nothing(*plugin)
            environment.run("fast-ckpt", "bench", "bench", "--quick")  # Before any framework is there.
            environment.install(
                "-r", ROOT / "requirements/training.txt", f"megatron-core=={MEGATRON}", "wandb"
            )
            environment.run("python", "checks/check_switch.py")
            if source == "git":
                environment = virtual_environment(session, directory / "nemo3", sys.executable)
                environment.install(
                    "-r", ROOT / "requirements/megatron.txt", "-r", ROOT / "requirements/nemo3.txt"
                )
                environment.install_changing_nothing(*plugin)
            environment.run("python", "examples/demo.py", "--layers=2", "--hidden-size=64")


@nox.session(name="demo-local", default=False)
def demo_local(session: nox.Session) -> None:
    """Train on three nodes, lose one and resume. Arguments after `--` go to the script."""
    with_megatron(session, MEGATRON).run("python", "examples/megatron/lose_a_node.py", *session.posargs)


@nox.session(default=False)
def long(session: nox.Session) -> None:
    """The sweeps of kills and interrupts, preemption, the GPU's scenarios on gloo, Ray and verl."""
    environment, sweeps = with_megatron(session, MEGATRON), "tests/adapters/test_file_trainers.py"
    environment.test(*LONG_TESTS, require="training")
    environment.test("tests/trainers/test_recipes.py", "-m", "training", require="training")
    packages = clients_beside(environment)
    path = os.pathsep.join([packages, nvrx_beside(environment)])
    environment.test(*LONG_CLIENT_TESTS, sweeps, "-m", "clients", require="clients", PYTHONPATH=path)
    environment.test(DOCTOR_ON_REAL_TRAINERS, require="clients", PYTHONPATH=path)
    # verl schedules async saves on a queue that later releases don't have.
    older = beside(
        environment, "megatron-for-verl", "--no-compile", f"megatron-core=={MEGATRON_WITH_VERLS_QUEUE}"
    )
    path = os.pathsep.join([older, packages])
    environment.test("tests/clients/test_verl.py", "-k", "async", require="clients", PYTHONPATH=path)
    with_trainers(session).test(sweeps, DOCTOR_ON_REAL_TRAINERS, require="trainers")


@nox.session(default=False)
def cephfs(session: nox.Session) -> None:
    """Two nodes on a real CephFS. `make test-cephfs` installs Ceph first."""
    with_megatron(session, MEGATRON).test("tests/cephfs", require="training")


@nox.session(default=False)
def benchmarks(session: nox.Session) -> None:
    """Measure everything in docs/benchmarks.md. Arguments after `--` go to the driver."""
    environment = with_megatron(session, MEGATRON)
    for install_beside in (nvrx_beside, cloud_beside, bridge_beside):
        install_beside(environment)
    beside(environment, "peers", "-r", "requirements/dcp-peers.txt")
    # DeepSpeed would compile its writer in the middle of the run, which takes minutes.
    compile_writer = "from deepspeed.ops.op_builder import AsyncIOBuilder; AsyncIOBuilder().load()"
    with_trainers(session).run("python", "-c", compile_writer)
    with_nemo2(session)
    environment.run("python", "-m", "examples.measure.benchmarks", *session.posargs)
