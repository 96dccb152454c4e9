apiVersion: v2
name: warren
description: MicroVM sandboxes for AI agents, on your own PostgreSQL and object store
type: application
version: 0.1.0
appVersion: 0.1.0
