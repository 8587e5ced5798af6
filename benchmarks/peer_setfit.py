"""SetFit with the 20 pairs of each kind for a text that its paper uses: MODEL TRAIN TEST OUTPUT."""

import csv
import json
import pathlib
import sys

import datasets
import setfit


def read(name):
    with open(name, encoding="utf-8", newline="") as file:
        return datasets.Dataset.from_list(list(csv.DictReader(file)))


name, train, test, output = sys.argv[1:]
model, test = setfit.SetFitModel.from_pretrained(name), read(test)
settings = setfit.TrainingArguments(output, num_iterations=20, report_to="none", save_strategy="no")
setfit.Trainer(model, settings, train_dataset=read(train)).train()
found = model.predict(list(test["text"]))
accuracy = 100 * sum(a == b for a, b in zip(found, test["label"], strict=True)) / len(test)
pathlib.Path(output).mkdir(exist_ok=True)
pathlib.Path(output, "results.json").write_text(json.dumps({"test": {"accuracy": float(accuracy)}}))
