# Run `weightsync init mesh` in a copy of this folder, and then `kubectl apply -k .`. See docs/guides/cluster.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [members.yaml, trainer.yaml, engine.yaml]

images:
  - { name: weightsync, newName: registry.example.com/weightsync }
  - { name: trainer, newName: registry.example.com/trainer }
  - { name: vllm, newName: vllm/vllm-openai, newTag: v0.36.0 }
  - { name: nginx, newTag: stable-alpine }

# The owner's key is not in it. Each pod mounts only its own ticket, and only in the daemon's container.
secretGenerator:
  - name: weightsync-tickets
    files: [mesh/reader.ticket, mesh/writer.ticket]

configMapGenerator:
  - name: engine-proxy
    files: [nginx.conf]
