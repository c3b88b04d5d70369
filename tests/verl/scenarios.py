"""Starting verl takes far longer than training, so one job calls the trainer's `fit` once for each scenario.

The plan is a JSON file that the job's config names. What each scenario did is written beside it.
"""

import hashlib
import json
import logging
from pathlib import Path
from unittest.mock import patch

import ray
from omegaconf import OmegaConf


def run_each_scenario(trainer_class):
    fit = trainer_class.fit

    def fit_each(trainer, *arguments):
        plan = Path(trainer.config.plan)
        outcomes = {name: run(trainer, fit, arguments, **given) for name, given in json.loads(plan.read_text()).items()}
        plan.with_name("outcomes.json").write_text(json.dumps(outcomes))

    trainer_class.fit = fit_each


def run(trainer, fit, arguments, overrides, fault=None):
    (worker,) = trainer.actor_rollout_wg.workers
    (replica,) = (getattr(trainer, "llm_server_manager", None) or trainer.async_rollout_manager).rollout_replicas
    ray.get(worker.__ray_call__.remote(begin_again, fault))
    replica.world_size = 2 if fault == "an unknown engine process" else 1
    trainer.global_steps, trainer.train_dataloader_it = 0, None
    if hasattr(trainer, "_init_dump_executor"):
        trainer._init_dump_executor()
    if hasattr(trainer, "replay_buffer"):
        trainer.replay_buffer.poll_interval = 0.05
    earlier = {key: OmegaConf.select(trainer.config, key) for key in overrides}
    for key, value in overrides.items():
        OmegaConf.update(trainer.config, key, value)
    lines, error = [], None
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    with patch.object(logging.getLogger("tensortap.verl"), "handlers", [handler]):
        try:
            fit(trainer, *arguments)
        except ValueError as refusal:
            error = str(refusal)
    for key, value in earlier.items():
        OmegaConf.update(trainer.config, key, value)
    weights, generated = ray.get([worker.__ray_call__.remote(hash_weights), replica.server_handle.take_count.remote()])
    return {"log": lines, "error": error, "weights": weights, "generated": generated}


def begin_again(_, fault):
    from stand_ins import MODELS

    for model, optimizer, first_weights in MODELS.values():
        model.load_state_dict(first_weights)
        optimizer.state.clear()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 1e-3
        model.model.layers[1].mlp.act_fn._forward_hooks.clear()
    if fault == "learning rates":
        for _, optimizer, _ in MODELS.values():
            optimizer.param_groups[0]["lr"] = 2e-3
    elif fault == "reference activation":
        # It goes wrong once the actor has been updated, and so from step 1.
        has_trained = MODELS["actor"][1].state
        activation = MODELS["ref"][0].model.layers[1].mlp.act_fn
        activation.register_forward_hook(lambda _, inputs, output: inputs[0].relu() if has_trained else output)


def hash_weights(_):
    from stand_ins import MODELS

    return {
        role: hashlib.sha256(b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())).hexdigest()
        for role, (model, _, _) in MODELS.items()
    }


def reward(solution_str, ground_truth, **_):
    return len(set(solution_str) & set(ground_truth)) / 3 + len(solution_str) / 10
