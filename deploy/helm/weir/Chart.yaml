apiVersion: v2
name: weir
description: An admission-control gateway that keeps vLLM latency targets under overload
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
