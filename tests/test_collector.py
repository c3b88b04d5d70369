"""The parts of the verl collector that need no verl. tests/verl has the rest."""

import json
import multiprocessing
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import tensortap
import torch
from torch import nn


@pytest.fixture(autouse=True)
def collector(monkeypatch):
    """Importing the package hooks imports and child processes, which other tests must not inherit."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    process = multiprocessing.current_process()
    monkeypatch.setattr(process, "_config", dict(process._config))
    from tensortap.verl import codec, layers, replay, root, settings

    return SimpleNamespace(codec=codec, layers=layers, replay=replay, Root=root.Root, Settings=settings.Settings)


def read(collector, text, encoding="utf-8"):
    Path("settings.yaml").write_bytes(text.encode(encoding))
    return collector.Settings.read(Path("settings.yaml"), Path("/launched"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_as_people_save_them(collector, encoding):
    text = "precision_collector:  # 精度\r\n  dump_path: ./我的 dump\r\n  mock_random_seed: None\r\n  step_end: -1\r\n"
    settings = read(collector, text, encoding)
    assert (settings.dump_path, settings.mock_random_seed) == ("/launched/我的 dump", None)
    assert 10**6 in settings.span("step") and settings.span("token_range") == range(1)


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ("{key_data_dmp: True}", "did you mean `key_data_dump`"),
        ("{msprobe: 'False'}", "`msprobe` must be True or False"),
        ("{step_start: 3}", "step_start is 3 and step_end is 0"),
        ("{task: overflow_check}", "overflow_check"),
        ("", "has no section `precision_collector:`"),
        ("!!python/object/apply:os.getcwd []", "could not determine a constructor"),
    ],
)
def test_wrong_settings_are_refused(collector, keys, problem):
    with pytest.raises(ValueError, match=f"settings.yaml: .*{problem}"):
        read(collector, f"precision_collector: {keys}")


def replaying(collector, saved_steps, total_steps, **settings):
    for step in saved_steps:
        (path := collector.replay.rollout_file(Path("saved"), step, 0)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(collector.codec.encode(step)[0])
    return collector.replay.Replay(collector.Settings(mock_data_path="saved", **settings), total_steps)


@pytest.mark.parametrize(
    ("seed", "first", "last", "expected"),
    [
        (15, 0, 10, [10, 0, 8, 1, 10, 0, 9, 7, 9, 10, 2, 3, 7, 3, 2, 2, 9, 9, 8, 2]),
        (42, 0, 10, [7, 0, 3, 2, 8, 7, 9, 0, 4, 0, 2, 5, 0, 2, 7, 5]),
        (-1, 2, 4, [2, 3, 4, 2, 3]),
        (-1, 9, -1, [9, 10, 9]),
        (None, 5, 5, [0, 1, 2]),
    ],
)
def test_each_mode_loads_its_steps(collector, seed, first, last, expected):
    settings = {"mock_random_seed": seed, "mock_step_start": first, "mock_step_end": last}
    replay = replaying(collector, range(11), len(expected), **settings)
    assert [replay.load(step, 0) for step in range(len(expected))] == expected


def test_missing_and_cut_rollouts_are_refused_at_once(collector):
    with pytest.raises(ValueError, match="has no saved rollouts"):
        replaying(collector, [], 3)
    with pytest.raises(ValueError, match=r"needs steps 0 to 3, .* no rollout of step 1\."):
        replaying(collector, [0, 2, 3], 9, mock_random_seed=7, mock_step_end=3)
    assert replaying(collector, [], 4).load(2, 0) == 2, "a resumed run needs only its own steps"
    path = Path("saved/data/rollouts/step3-0.safetensors")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"step3-0\.safetensors is cut short"):
        replaying(collector, [], 4).load(2, 0)


def test_a_rollout_comes_back_with_every_type(collector):
    ragged = numpy.empty(2, object)
    ragged[:] = [[{"role": "用户"}], [numpy.float32(0.1)]]
    tokens = torch.tensor([[2**40, 1], [2, 3]])
    rollout = {
        "tensors": [tokens, tokens.T, tokens.bfloat16(), tokens > 2, torch.tensor(1.5), torch.empty(0, 3)],
        "arrays": [ragged, numpy.array(["a", "bc"]), numpy.ones((2, 1), numpy.int32), numpy.array([]), numpy.True_],
        (1, "key"): [None, True, 2**70, float("nan"), -0.0, b"\xff", (1, [2]), {3}, {"dict": {4: 5}}, "\ud800"],
    }
    content, left_out = collector.codec.encode({**rollout, "other": Path()})
    Path("rollout").write_bytes(content)
    assert repr(collector.codec.decode(Path("rollout"))) == repr({**rollout, "other": None})
    assert [kind.rpartition(".")[2] for kind in left_out] == ["PosixPath"]


def test_an_earlier_run_is_moved_aside_whole(collector):
    root = collector.Root(collector.Settings(dump_path="dump"))
    root.begin()
    Path("dump/critic_update").mkdir()
    Path("dump/notes.txt").touch()
    root.add_gap("no critic")
    collector.Root(collector.Settings(dump_path="dump")).begin()
    assert sorted(path.name for path in Path("dump").iterdir()) == ["collector.json", "earlier1", "notes.txt"]
    assert json.loads(Path("dump/earlier1/collector.json").read_text())["gaps"] == ["no critic"]


def test_stages_take_turns_in_one_worker_and_snapshot_its_memory(collector, monkeypatch):
    history = []
    memory = SimpleNamespace(
        _record_memory_history=lambda enabled="all", **_: history.append(enabled), _snapshot=lambda: list(history)
    )
    monkeypatch.setattr(torch, "npu", SimpleNamespace(memory=memory, is_available=lambda: True), raising=False)
    layers, chunks = collector.layers, [nn.Linear(2, 2), nn.Linear(2, 2)]
    # As in a Megatron worker with LoRA, which has no reference model of its own.
    worker = SimpleNamespace(worker_dict={"actor": SimpleNamespace(actor_module=chunks, ref=None)})
    stages = ["reference_compute_log_prob", "actor_update"]
    orders = [layers.Order("dump", stage, 4, "L0", "statistics", True, 0, 0) for stage in stages]
    for order in orders * 2:
        layers.start(worker, order)
        chunks[1](chunks[0](torch.ones(2))).sum().backward()
        layers.stop(worker, order)
    for order in orders:
        layers.finish(worker, order)
        dump = tensortap.load(f"dump/{order.stage}")
        assert (dump.steps, dump.gaps, len(dump.find("Module.1.Linear.parameters_grad"))) == ([4], [], 2)
    assert history == ["all", None] * 4
    assert Path("dump/memory_snapshot/actor_update/step4/rank0.pickle").read_bytes() == pickle.dumps(history[:-1])
    with pytest.raises(LookupError, match="no critic model"):
        layers.start(worker, orders[0]._replace(stage="critic_update"))


def test_what_cannot_be_attached_to_is_said_loudly(python):
    """With the least of Ray and verl that the hooks touch."""
    Path("verl/utils").mkdir(parents=True)
    Path("verl/utils/tracking.py").write_text("class Tracking:\n    def __init__(self, config): pass")
    Path("ray.py").write_text("is_initialized = lambda: False\ninit = lambda **options: options")
    done = python("""
        import json, os
        import tensortap.verl
        import ray
        from msprobe.core import SingleSave
        from verl.utils.tracking import Tracking

        print(json.dumps(ray.init(runtime_env={"env_vars": {"VERL_USE_EXTERNAL_MODULES": "theirs", "A": "b"}})))
        os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"] = '{"runtime_env": {"env_vars": {"VERL_USE_EXTERNAL_MODULES": ""}}}'
        print(json.dumps(ray.init()))
        Tracking(config={"ascend_precision_collector": "None"})
        Tracking(config={"ascend_precision_collector": "settings.yaml"})
    """)
    alone, in_a_job = (json.loads(line)["runtime_env"]["env_vars"] for line in done.stdout.splitlines())
    assert in_a_job == {"TENSORTAP_VERL_LAUNCH_FOLDER": str(Path.cwd())}
    assert alone == {"VERL_USE_EXTERNAL_MODULES": "theirs,tensortap.verl", "A": "b", **in_a_job}
    assert done.stderr.count("cannot attach to this trainer") == 1


# The least of Ray, OmegaConf and verl that a training step touches. A stuck worker never answers.
TRAINER = """
    import json, sys, typing
    from pathlib import Path
    from types import SimpleNamespace
    from unittest.mock import MagicMock

    is_stuck = False

    def get(calls, timeout=None):
        if is_stuck and timeout is None:
            sys.exit("waited for ever")
        if is_stuck:
            raise TimeoutError
        return calls

    class RayPPOTrainer:
        config = MagicMock(get=lambda _: "settings.yaml")
        global_steps = 1

    sys.modules["verl.trainer.ppo.ray_trainer"] = SimpleNamespace(RayPPOTrainer=RayPPOTrainer)
    sys.modules["omegaconf"] = MagicMock()
    sys.modules["ray"] = SimpleNamespace(get=get, init=print, is_initialized=bool)
    Path("settings.yaml").write_text("precision_collector: {msprobe: True, dump_path: dump, actor_train_dump: True}")
    import tensortap.verl
"""


def gaps():
    return json.loads(Path("dump/collector.json").read_text())["gaps"]


def test_a_stage_that_raises_is_marked_and_the_run_does_not_wait_for_stuck_workers(python):
    recipe = """
    class Recipe(RayPPOTrainer):
        async_rollout_manager = actor_rollout_wg = MagicMock()
        _get_gen_batch = _balance_batch = _compute_old_log_prob = _compute_ref_log_prob = None
        _compute_values = _update_critic = None

        def _update_actor(self, batch):
            global is_stuck
            is_stuck = True
            raise MemoryError("one rank")

        def fit(self):
            self._update_actor(None)

    Recipe().fit()
    """
    assert python(TRAINER + recipe, status=1).stderr.endswith("MemoryError: one rank\n")
    assert gaps()[0] == "actor_update raised MemoryError in step 0"


def test_a_recipe_of_another_shape_still_trains_and_the_dump_says_so(python):
    recipe = """
    class Recipe(RayPPOTrainer, typing.Generic[typing.AnyStr]):
        def fit(self):
            print("trained")

    Recipe[str]().fit()
    """
    assert python(TRAINER + recipe).stdout == "trained\n" and "could not record this kind of trainer" in gaps()[0]


def test_an_engines_socket_serves_its_own_user_and_key_alone_and_no_peer_holds_it_up(python):
    done = python("""
        import multiprocessing, os, socket
        from unittest.mock import patch
        from tensortap.verl import channel

        socket.setdefaulttimeout(600)
        print(channel.ask(os.getpid(), b"early"))
        channel.listen(bytes.upper)
        address = channel.address(os.getpid())
        silent = socket.socket(socket.AF_UNIX)
        silent.connect(address)
        print(channel.ask(os.getpid(), b"order"))
        with patch("os.geteuid", lambda: -1), socket.socket(socket.AF_UNIX) as other_user:
            other_user.connect(address)
            print(other_user.recv(1), channel.ask(os.getpid(), b"order"))
        try:
            multiprocessing.connection.Client(address, authkey=b"another family")
        except multiprocessing.AuthenticationError:
            print("refused")
    """)
    assert done.stdout.splitlines() == ["None", "b'ORDER'", "b'' None", "refused"]


def test_a_file_that_does_not_fit_leaves_nothing_behind(python):
    done = python(
        """
        import resource
        from pathlib import Path
        from tensortap.core.files import write_private

        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        write_private(Path("dump/rollout"), bytes(2000))
        """,
        status=1,
    )
    assert "File too large" in done.stderr and not list(Path("dump").iterdir())
