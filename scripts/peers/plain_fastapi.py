"""A torch network behind FastAPI, as FastAPI's tutorial would write it.

plain_fastapi.py BUNDLE PORT
"""

import sys

import torch
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

import orchestrator

model = orchestrator.load(sys.argv[1])  # only for the network and its constants
network, classes, preprocessing = model.network, model.classes, model.preprocessing
app = FastAPI()


class Digits(BaseModel):
    inputs: list[list[list[list[float]]]]


class Prediction(BaseModel):
    label: str
    probabilities: dict[str, float]


@app.post("/predict")
def predict(digits: Digits) -> list[Prediction]:
    with torch.inference_mode():
        batch = (torch.tensor(digits.inputs) - preprocessing.mean[0]) / preprocessing.std[0]
        rows = network(batch).softmax(1)
    return [
        Prediction(label=classes[best], probabilities=dict(zip(classes, row, strict=True)))
        for best, row in zip(rows.argmax(1).tolist(), rows.tolist(), strict=True)
    ]


if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[2]), access_log=False)
