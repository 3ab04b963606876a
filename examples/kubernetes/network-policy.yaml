# These pods reach only each other and the name server. Add your server's own traffic: its API
# (8000 in vLLM), and any download of the model, router or etcd.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kv-cache
spec:
  podSelector:
    matchLabels: {app: kv-cache}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: kv-cache}
      ports:
        - {protocol: TCP, port: 5600, endPort: 5607}  # vLLM adds the data-parallel rank
        - {protocol: TCP, port: 7000, endPort: 7031}
        - {protocol: UDP, port: 7000, endPort: 7031}  # only for SPRAY
  egress:
    - to:
        - podSelector:
            matchLabels: {app: kv-cache}
      ports:
        - {protocol: TCP, port: 5600, endPort: 5607}  # vLLM adds the data-parallel rank
        - {protocol: TCP, port: 7000, endPort: 7031}
        - {protocol: UDP, port: 7000, endPort: 7031}  # only for SPRAY
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
      ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
