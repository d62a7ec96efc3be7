# The shape of the secret. Its values are empty so that no known token is ever deployed: neither Ray
# nor the API starts with them. Fill them in a copy, or leave this file out and run:
#   kubectl create secret generic hetero \
#     --from-literal=auth_token=$(openssl rand -hex 32) \
#     --from-literal=api_token=$(openssl rand -hex 32)
apiVersion: v1
kind: Secret
metadata:
  name: hetero
type: Opaque
stringData:
  auth_token: ""  # Ray's, under the key that KubeRay expects; it runs any code on the cluster
  api_token: ""   # the one that clients of the API send
