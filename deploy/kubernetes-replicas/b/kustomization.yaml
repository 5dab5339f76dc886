# One replica: a router and its own stages. For another, copy this folder and change its letter in all three places.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../kubernetes]
nameSuffix: -b
labels:
  - { pairs: { replica: b }, includeSelectors: true }
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: { name: router }
      spec:
        template:
          spec:
            containers:
              - name: router
                env:
                  - { name: STAGEWISE_STAGE, value: stages-b }
