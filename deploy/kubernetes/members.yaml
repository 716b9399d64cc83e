# The name "weightsync" resolves to every member's address.
apiVersion: v1
kind: Service
metadata:
  name: weightsync
spec:
  clusterIP: None
  # A member is not ready until it has a model, and it gets that from the others.
  publishNotReadyAddresses: true
  selector: { weightsync: member }
  ports:
    - { name: mesh, port: 7447 }
