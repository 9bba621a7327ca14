# kubectl apply --kustomize deploy/kubernetes, once the Secret exists: see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: splitserve
resources:
  - base
# components:
#   - gpu
#   - rdma
#   - autoscaling
images:
  - name: splitserve
    newName: splitserve # with your registry in front
    newTag: 0.1.0
