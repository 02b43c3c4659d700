# What every job needs first.
apiVersion: v1
kind: Namespace
metadata:
  name: rayrcnn
---
# Ray's pods run as this account. Give it a cloud role with ../aws/s3-policy.json.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rayrcnn
  namespace: rayrcnn
---
# Whoever reaches Ray's ports can run code, so only this namespace and the operator may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rayrcnn
  namespace: rayrcnn
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
