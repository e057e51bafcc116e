"""TRL: a LoRA on prompts and completions, with gatelab's recipe."""

import runpy
from collections.abc import Callable
from statistics import fmean
from types import SimpleNamespace

from datasets import Dataset
from handover import perform
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer


def lora(job: SimpleNamespace) -> Callable[[], object]:
    runpy.run_path(job.gatelabs_attention)  # which registers it
    tokenizer = AutoTokenizer.from_pretrained(job.weights)

    def tokenised(row: dict[str, str]) -> dict[str, list[int]]:
        """Left to itself, it would also learn the line break after the end mark, which lowers its mean loss."""
        asked = [{"role": "user", "content": row["input"]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        completion = [*tokenizer.encode(row["target"]), tokenizer.eos_token_id]
        return {"input_ids": prompt + completion, "completion_mask": [0] * len(prompt) + [1] * len(completion)}

    pairs = list(map(tokenised, job.rows))
    config = SFTConfig(
        output_dir="out",
        model_init_kwargs={"dtype": job.dtype, "attn_implementation": job.settings["attention"]},
        per_device_train_batch_size=job.settings["rows_a_pass"],
        gradient_accumulation_steps=job.batch_size // job.settings["rows_a_pass"],
        gradient_checkpointing=False,
        num_train_epochs=job.epochs,
        learning_rate=job.learning_rate,
        warmup_steps=0,
        max_length=None,
        completion_only_loss=True,
        bf16=job.dtype == "bfloat16",
        use_cpu=job.device == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    adapters = LoraConfig(r=job.rank, lora_alpha=2 * job.rank, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(job.weights, config, train_dataset=Dataset.from_list(pairs), peft_config=adapters)

    def work() -> object:
        trainer.train()
        trainer.save_model()
        return fmean(
            log["loss"] for log in trainer.state.log_history if "loss" in log and log["epoch"] > job.epochs - 1
        )

    return work


if __name__ == "__main__":
    perform(lora)
