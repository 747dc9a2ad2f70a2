apiVersion: v2
name: mstar
description: Serves one model with mstar, standalone or behind NVIDIA Dynamo or Triton
type: application
version: 0.1.0
appVersion: "0.1.0"
