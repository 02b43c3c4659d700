# detect.yaml every night, with nothing alpha. It reads that file from a ConfigMap:
#   kubectl --namespace rayrcnn create configmap rayrcnn-detect --from-file infra/kubernetes/detect.yaml
apiVersion: batch/v1
kind: CronJob
metadata:
  name: rayrcnn-nightly
  namespace: rayrcnn
spec:
  schedule: "0 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0  # the RayJob has its own retries
      activeDeadlineSeconds: 79200
      template:
        spec:
          serviceAccountName: rayrcnn-nightly
          restartPolicy: Never
          volumes:
            - name: job
              configMap: {name: rayrcnn-detect}
          containers:
            - name: submit
              image: alpine/kubectl:1.34.1  # any image with kubectl and sh
              volumeMounts:
                - {name: job, mountPath: /job}
              securityContext: {runAsUser: 1000, allowPrivilegeEscalation: false}
              command:
                - sh
                - -ec
                - |
                  kubectl delete --filename /job/detect.yaml --ignore-not-found --cascade foreground
                  kubectl create --filename /job/detect.yaml
                  while sleep 30; do
                    case $(kubectl get --filename /job/detect.yaml --output 'jsonpath={.status.jobDeploymentStatus}') in
                      Complete) exit 0 ;;
                      *Failed) echo "detection failed: kubectl describe rayjob says why" >&2; exit 1 ;;
                    esac
                  done
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rayrcnn-nightly
  namespace: rayrcnn
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rayrcnn-nightly
  namespace: rayrcnn
rules:
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [create, delete, get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rayrcnn-nightly
  namespace: rayrcnn
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: rayrcnn-nightly}
subjects:
  - {kind: ServiceAccount, name: rayrcnn-nightly, namespace: rayrcnn}
