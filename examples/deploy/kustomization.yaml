# kubectl apply -k examples/deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [daemonset.yaml]
images:
  - name: kvrack
    newName: registry.example/kvrack    # where you have pushed the image
    newTag: 0.1.0
# The map's name follows its contents, so a new config restarts the pods.
configMapGenerator:
  - name: kvrack
    files: [kvrack.yaml]
