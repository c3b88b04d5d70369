"""Stands in for vLLM: a server, whose child process samples from a real model and never imports verl.

The child keeps the first weights. It never answers a prompt twice alike, and the order of prompts changes nothing.
"""

import importlib
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

RUNNER = """
class GPUModelRunner:
    def __init__(self, model):
        self.model = model

    def execute_model(self, batch):
        return self.model(batch.tokens, use_cache=False).logits[0, -1] if batch.total_num_scheduled_tokens else None
"""


def run_engine(model_path, requests):
    import torch
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(model_path)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vllm/v1/worker").mkdir(parents=True)
        Path(folder, "vllm/v1/worker/gpu_model_runner.py").write_text(RUNNER)
        sys.path.insert(0, folder)
        runner = importlib.import_module("vllm.v1.worker.gpu_model_runner").GPUModelRunner(model)
    generators = {}
    requests.send("ready")
    while True:
        prompt, tokens, log_probs = requests.recv(), [], []
        generator = generators.setdefault(tuple(prompt), torch.Generator().manual_seed(sum(prompt)))
        runner.execute_model(SimpleNamespace(total_num_scheduled_tokens=0))
        with torch.inference_mode():
            for _ in range(torch.randint(3, 7, (), generator=generator)):
                batch = SimpleNamespace(total_num_scheduled_tokens=1, tokens=torch.tensor([prompt + tokens]))
                scores = runner.execute_model(batch).log_softmax(0)
                # The first three are special tokens.
                tokens.append(3 + torch.multinomial(scores[3:].exp(), 1, generator=generator).item())
                log_probs.append(scores[tokens[-1]].item())
        requests.send((tokens, log_probs))


class Server:
    def __init__(self, model_path):
        # What `import verl` does in a real server, without the seconds that it takes.
        importlib.import_module(os.environ["VERL_USE_EXTERNAL_MODULES"].split(",")[0])
        self.requests, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("spawn").Process(target=run_engine, args=(model_path, theirs), daemon=True).start()
        theirs.close()
        self.served = 0

    def wait_for_engine(self):
        self.requests.recv()

    def generate(self, prompt_ids, **_):
        self.served += 1
        self.requests.send(list(prompt_ids))
        tokens, log_probs = self.requests.recv()
        unused = dict.fromkeys(["routed_experts", "stop_reason", "num_preempted"])
        steps = dict.fromkeys(["global_steps", "min_global_steps", "max_global_steps"], 0)
        return SimpleNamespace(token_ids=tokens, log_probs=log_probs, extra_fields=steps, **unused)

    def take_count(self):
        served, self.served = self.served, 0
        return served
