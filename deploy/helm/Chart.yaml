apiVersion: v2
name: stoker
description: Serves a large language model, one replica to a GPU
type: application
version: 0.1.0
appVersion: "0.1.0"
