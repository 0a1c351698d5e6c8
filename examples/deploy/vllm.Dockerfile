# vLLM's image with kvrack's wheel. From the repository's root, after `scripts/release target/out`:
# docker build -f examples/deploy/vllm.Dockerfile -t vllm-kvrack:0.1.0 target/out
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0
FROM $VLLM_IMAGE
COPY kvrack-*.whl /tmp/wheel/
RUN uv pip install --system /tmp/wheel/*.whl
