"""Runs verl's own `main_ppo` on a Ray cluster that was started first, in another folder and with no collector."""

import json
import os
import string
import subprocess
import sys
from pathlib import Path

import ray_cluster

HERE = Path(__file__).parent
STEPS, PROMPTS_IN_A_STEP, RESPONSES_TO_A_PROMPT = 3, 2, 2
# So that a busy machine is slow, and no more.
PATIENCE = {
    "TQ_STORAGE_HANDSHAKE_TIMEOUT": "600",
    "TQ_DATA_UPDATE_RESPONSE_TIMEOUT": "600",
}
OVERRIDES = f"""
    data.train_batch_size={PROMPTS_IN_A_STEP} data.max_prompt_length=12 data.max_response_length=6 data.shuffle=False
    data.dataloader_num_workers=0 data.filter_overlong_prompts=False data.val_max_samples=1
    actor_rollout_ref.model.use_remove_padding=False +actor_rollout_ref.model.override_config.attn_implementation=sdpa
    actor_rollout_ref.actor.ppo_mini_batch_size=1 actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2
    actor_rollout_ref.actor.use_kl_loss=True actor_rollout_ref.actor.use_torch_compile=False
    actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=2 actor_rollout_ref.rollout.name=stand_in
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=2 actor_rollout_ref.rollout.n={RESPONSES_TO_A_PROMPT}
    actor_rollout_ref.rollout.tensor_model_parallel_size=1 actor_rollout_ref.rollout.agent.num_workers=1
    actor_rollout_ref.rollout.calculate_log_probs=True actor_rollout_ref.rollout.enforce_eager=True
    critic.ppo_micro_batch_size_per_gpu=2 +critic.model.override_config.attn_implementation=sdpa
    reward.num_workers=1 reward.custom_reward_function.path={HERE}/scenarios.py
    reward.custom_reward_function.name=reward
    trainer.n_gpus_per_node=1 trainer.logger=[console] trainer.total_training_steps={STEPS} trainer.resume_mode=disable
    trainer.val_before_train=False +ascend_precision_collector=record.yaml
""".split()


def write_inputs(folder):
    """A Llama with two layers, a tokenizer of letters, and prompts of different lengths."""
    import torch
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    letters = ["<pad>", "<end>", "<unknown>", *string.ascii_lowercase, ":", "\n"]
    tokenizer = Tokenizer(models.WordLevel({letter: index for index, letter in enumerate(letters)}, "<unknown>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    template = "{% for m in messages %}{{ m['content'] }}{% endfor %}{% if add_generation_prompt %}:{% endif %}"
    special = {"pad_token": "<pad>", "eos_token": "<end>", "chat_template": template}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder / "model")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(letters), pad_token_id=0, eos_token_id=1, initializer_range=0.3, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder / "model")
    rows = [
        {
            "data_source": "words",
            "prompt": [{"role": "user", "content": word}],
            "reward_model": {"ground_truth": word[::-1]},
            "extra_info": {"index": index},
        }
        for index, word in enumerate(["sun", "gradient", "tensor", "tap", "rank", "optimizer"])
    ]
    (folder / "prompts.json").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def run(folder, inputs, packages, overrides):
    """`folder` holds `plan.json` and the collector's settings."""
    (home := folder / "home").mkdir()
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, [*packages, HERE, os.environ["PYTHONPATH"]])),
        **PATIENCE,
        "HF_HUB_OFFLINE": "1",
        # A dozen processes import torch and verl, and compiling those takes twice as long as running them.
        "PYTHONPYCACHEPREFIX": str(packages[0].with_name("bytecode")),
    }
    for name in ("VERL_USE_EXTERNAL_MODULES", "PYTHONDONTWRITEBYTECODE"):
        environment.pop(name, None)
    paths = [f"data.{part}_files={inputs}/prompts.json" for part in ("train", "val")]
    paths += [f"{owner}.model.path={inputs}/model" for owner in ("actor_rollout_ref", "critic")]
    command = [
        sys.executable,
        "-m",
        "verl.trainer.main_ppo",
        *OVERRIDES,
        *paths,
        f"+plan={folder}/plan.json",
        *overrides,
    ]
    # The GPU is only a number that verl's scheduling asks for.
    with ray_cluster.running(home, [home], environment, num_cpus=12, num_gpus=1) as environment:
        environment["VERL_USE_EXTERNAL_MODULES"] = "tensortap.verl,stand_ins"
        with (folder / "job.log").open("w") as log:
            done = subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=log, timeout=1500)
    assert done.returncode == 0, (folder / "job.log").read_text()[-6000:]
    return json.loads((folder / "outcomes.json").read_text())
