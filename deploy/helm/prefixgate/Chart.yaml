apiVersion: v2
name: prefixgate
description: Gateways that route by prefix, in front of vLLM pods
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
