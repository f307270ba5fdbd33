# All that `nightrig run --runtime kubernetes` needs. Give it a namespace of its own:
#   kubectl create namespace nightrig
#   kubectl apply --namespace nightrig --filename deploy/rbac.yaml
# This account is the orchestrator's. Jobs get no token.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nightrig
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nightrig
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, delete, deletecollection]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # Input and output. A WebSocket opens with GET, and newer servers also ask for `create`.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # Forwarded variables. nightrig can read no Secret back.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # Why a Job got no pod, or a pod did not start.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nightrig
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: nightrig
subjects:
  - kind: ServiceAccount
    name: nightrig
