# The image of the Docker runner. hotloop itself is mounted at run time, so only a new torch calls for a new image.
ARG PYTHON=3.12
FROM python:${PYTHON}-slim

# Triton needs a C compiler at run time. CUDA C++ solutions also need nvcc: add the CUDA toolkit for those.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

ARG TORCH
RUN pip install --no-cache-dir "torch${TORCH:+==$TORCH}" ninja numpy setuptools pydantic safetensors filelock jinja2

USER 65534:65534
