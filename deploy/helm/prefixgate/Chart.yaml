apiVersion: v2
name: prefixgate
description: Gateways that route by prefix, in front of vLLM pods
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
