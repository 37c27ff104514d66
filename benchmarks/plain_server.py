"""The usual server: FastAPI and eager timm.

python benchmarks/plain_server.py MODEL PORT
"""

import io
import sys

import timm_script
import torch
import uvicorn
from fastapi import FastAPI, Request
from starlette.concurrency import run_in_threadpool

if __name__ == "__main__":
    torch.set_num_threads(1)  # its best setting under load, where each request has a thread
    app, model = FastAPI(), timm_script.load(sys.argv[1])
    files = timm_script.Files([], model)

    @torch.inference_mode()
    def classify(data: bytes) -> dict:
        best = model(files.read(io.BytesIO(data))[None])[0].softmax(0).topk(5)
        return {
            "predictions": [{"index": i, "score": s} for s, i in zip(*(part.tolist() for part in best), strict=True)]
        }

    @app.post("/predict")
    async def predict(request: Request) -> dict:
        return await run_in_threadpool(classify, await request.body())

    uvicorn.run(app, port=int(sys.argv[2]), log_level="warning")
