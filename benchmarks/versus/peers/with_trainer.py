"""transformers' Trainer: the top layers of an encoder, with gatelab's recipe."""

from collections.abc import Callable
from types import SimpleNamespace

from handover import perform
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments


def encoder(job: SimpleNamespace) -> Callable[[], object]:
    tokenizer = AutoTokenizer.from_pretrained(job.weights)
    model = AutoModelForSequenceClassification.from_pretrained(
        job.weights, num_labels=len(job.options), attn_implementation=job.settings["attention"]
    )
    model.base_model.requires_grad_(False)
    model.base_model.layers[-job.top_layers :].requires_grad_(True)
    train, dev = (
        [
            {**tokenizer(row["input"]), "label": job.options.index(row["target"])}
            for row in job.rows
            if row["split"] == split
        ]
        for split in ("train", "dev")
    )
    arguments = TrainingArguments(
        output_dir="out",
        per_device_train_batch_size=job.batch_size,
        per_device_eval_batch_size=64,
        num_train_epochs=job.epochs,
        learning_rate=job.learning_rate,
        warmup_steps=0.1,
        train_sampling_strategy="group_by_length",
        bf16=job.dtype == "bfloat16",
        use_cpu=job.device == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=train, processing_class=tokenizer)

    def accuracy() -> float:
        found = trainer.predict(dev)
        return float((found.predictions.argmax(-1) == found.label_ids).mean())

    def work() -> object:
        trainer.train()
        trainer.save_model()
        return accuracy

    return work


if __name__ == "__main__":
    perform(encoder)
