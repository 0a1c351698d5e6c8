apiVersion: v2
name: kvrack
description: One kvrack server on each node, which keeps the KV cache of that node's LLM engines
version: 0.1.0
appVersion: 0.1.0
keywords: [kv-cache, llm, vllm]
