"""Tests of the gateway and of ports. All of them run in namespaces with no route outside."""
